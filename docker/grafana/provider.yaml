apiVersion: 1
providers:
  - name: Suffice
    options:
      path: /etc/grafana/dashboards
