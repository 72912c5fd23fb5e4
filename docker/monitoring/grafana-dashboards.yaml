apiVersion: 1
providers:
  - {name: tunerd, type: file, options: {path: /etc/grafana/dashboards}}
