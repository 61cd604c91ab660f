apiVersion: 1
providers:
  - name: Retrace
    options:
      path: /etc/grafana/dashboards
