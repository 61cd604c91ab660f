const $ = (id) => document.getElementById(id);
const PATH = "#58a6ff", WAYPOINT = "#ff9f43";
let refusal = "", current = {};

// The QR code brings the token after a #, which a browser never sends or logs.
function takeToken() {
  if (!location.hash) return;
  localStorage.token = location.hash.slice(1);
  history.replaceState(null, "", "/");
}

async function call(name, body, timeoutMs) {
  const response = await fetch(`/api/${name}`, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: { Authorization: `Bearer ${localStorage.token}` },
    signal: AbortSignal.timeout(timeoutMs),
  });
  const reply = await response.json();
  if (!response.ok) throw new Error(reply.error);
  return reply;
}

async function order(name, body = {}) {
  refusal = "";
  try { await call(name, body, 600000); } catch (error) { refusal = `${name} failed: ${error.message}`; }
}

function line(context, points, colour, width) {
  context.beginPath();
  for (const point of points) context.lineTo(...point);
  Object.assign(context, { strokeStyle: colour, lineWidth: width });
  context.stroke();
}

// The two edges of the strip of floor that the robot would sweep along these poses.
const edges = (poses, radius) => [-radius, radius].map((left) =>
  poses.map(([x, y, yaw]) => [x - left * Math.sin(yaw), y + left * Math.cos(yaw)]));

async function drawLive({ live, robot, hfov_deg, path = [], waypoints = [] }) {
  const canvas = $("live"), context = canvas.getContext("2d");
  if (!live) return context.clearRect(0, 0, canvas.width, canvas.height);
  const image = Object.assign(new Image(), { src: `data:image/jpeg;base64,${live}` });
  await image.decode();
  canvas.height = Math.round(canvas.width * image.height / image.width);
  context.drawImage(image, 0, 0, canvas.width, canvas.height);
  const focal = canvas.width / 2 / Math.tan(hfov_deg * Math.PI / 360);
  const project = (points) => points.filter(([x]) => x > 0.05).map(([x, y]) =>
    [canvas.width / 2 - focal * y / x, canvas.height / 2 + focal * robot.camera_height_m / x]);
  for (const edge of edges(path, robot.radius_m)) line(context, project(edge), PATH, 3);
  const [right, left] = edges(waypoints, robot.radius_m);
  right.forEach((point, i) => line(context, project([point, left[i]]), WAYPOINT, 5));
}

function drawPlan({ robot, path = [], waypoints = [] }) {
  const context = $("plan").getContext("2d"), scale = 100;
  const place = (points) => points.map(([x, y]) => [160 - scale * y, 155 - scale * x]);
  context.clearRect(0, 0, 320, 180);
  for (let at = -1.5; at <= 1.5; at += 0.5) {
    line(context, place([[at, -2], [at, 2]]), "#3a424d", 1);
    line(context, place([[-2, at], [2, at]]), "#3a424d", 1);
  }
  line(context, place(path), PATH, 3);
  line(context, place(waypoints), WAYPOINT, 6);
  context.beginPath();
  context.arc(160, 155, scale * robot.radius_m, 0, 7);
  Object.assign(context, { strokeStyle: "#e6e8eb", lineWidth: 2 }).stroke();
}

async function show(state) {
  if (String(state.routes) !== String(current.routes)) {
    const chosen = state.routes.find((name) => name === state.route) ?? $("routes").value;
    $("routes").replaceChildren(...state.routes.map((name) => new Option(name, name, false, name === chosen)));
  }
  current = state;
  $("state").textContent = `${state.state.replace("_", " ")} ${state.route && `(${state.route})`}`;
  $("state").className = state.state;
  $("reason").textContent = state.reason;
  $("error").textContent = [refusal, ...state.warnings].filter(Boolean).join(". ");
  $("progress").value = state.progress ?? 0;
  $("confidence").value = state.confidence ?? 0;
  if (state.keyframe) $("keyframe").src = `data:image/jpeg;base64,${state.keyframe}`;
  else $("keyframe").removeAttribute("src");
  $("go").disabled = $("home").disabled = state.active || !state.routes.length;
  $("record").textContent = state.state === "teaching" ? "Save" : "Record";
  $("record").disabled = state.active && state.state !== "teaching";
  drawPlan(state);
  await drawLive(state);
}

async function poll() {
  takeToken();
  try {
    await show(await call("state", null, 2000));
  } catch (error) {
    // An old picture must not pass for a live one.
    await drawLive({});
    Object.assign($("state"), { textContent: "not connected", className: "offline" });
    $("reason").textContent = "The robot may still be driving, and STOP may not reach it.";
    $("error").textContent = error.message;
  }
  setTimeout(poll, 200);
}

const go = (reverse) => order("go", { route: $("routes").value, reverse, stops: current.stops });
$("go").onclick = () => go(false);
$("home").onclick = () => go(true);
$("record").onclick = () => current.state === "teaching" ? order("stop") : order("record", { route: $("name").value.trim() });
// On touch and not on release, and by keyboard too.
$("stop").onpointerdown = $("stop").onclick = () => order("stop");
poll();
