"""An adaptation on the real trainer."""

import json
import urllib.request
from urllib.parse import parse_qs, urlencode, urlsplit

import pytest

from retrace.errors import NotFoundError
from retrace.mapping.corrector import PoseCorrector
from retrace_rpc.clients.trainer import TrainerClient
from retrace_services.stack import control as stacks
from waiting import eventually

COMMAND = (
    "adapt quick --remote --workers 1 --purpose validation --trips 3 --runs 2 --iterations 20 "
    "--explorations 0 --methods unadapted,constant,calibrated_matching"
)


@pytest.fixture(scope="module")
def stack_values():
    return {"workers": 1}


def test_its_result_is_in_the_registry_and_its_loss_on_the_dashboard(stack, cli, tmp_path):
    result = cli(*COMMAND.split(), "--out", tmp_path / "out")
    errors_m = {name: row["position_error_m"] for name, row in result["methods"].items()}
    assert errors_m["calibrated_matching"] < errors_m["unadapted"] / 2
    assert PoseCorrector.load(result["corrector"]).per_action.any()

    link = stacks.dashboards(stack)["DAgger"]
    (panel,) = (v[0] for v in parse_qs(urlsplit(link).query).values() if "adapt_loss" in v[0])

    def stages():
        url = f"{stacks.prometheus_url(stack)}/api/v1/query?{urlencode({'query': panel})}"
        with urllib.request.urlopen(url) as response:
            return [series["metric"]["stage"] for series in json.load(response)["data"]["result"]]

    eventually(lambda: stages() == ["constant"])

    assert cli(*COMMAND.split(), "--out", tmp_path / "out") == result
    trainer = TrainerClient(stack)
    (run,) = trainer.runs()
    trainer.delete(run.name)
    assert [each["id"] for each in cli("models", "list")["adaptations"]] == [run.model]
    cli("models", "pull", run.model, "--out", tmp_path / "later")
    assert json.loads((tmp_path / "later/results.json").read_text())["methods"] == result["methods"]
    with pytest.raises(NotFoundError, match="no adaptation"):
        trainer.pull_adaptation("0" * 16, tmp_path)


def test_it_takes_no_paths_from_a_client(stack, refusal, tmp_path):
    flags = "--pretrained", tmp_path / "shared", "--out", tmp_path / "out"
    assert "takes no paths" in refusal(*COMMAND.split(), *flags)
    assert not (tmp_path / "out").exists()
