{{- define "kuik.cache.router" }}
suffix: -router
component: router
replicas: {{ .Values.routers.replicas }}
resources: {{- toYaml .Values.routers.resources | nindent 2 }}
# Routing flags belong on the controller, which publishes them to the routers.
extraArgs: []
args:
  - router
  {{- include "kuik.cache.webhookArgs" . | nindent 2 }}
ports:
  - {name: admin, containerPort: 8080}
  {{- include "kuik.cache.webhookPort" . | nindent 2 }}
volumeMounts: {{- include "kuik.cache.webhookMounts" . | nindent 2 }}
volumes: {{- include "kuik.cache.webhookVolumes" . | nindent 2 }}
{{- end }}

{{- define "kuik.cache.routersObjects" }}
{{- if .Values.routers.replicas }}
{{- include "kuik.file" (dict "root" . "file" "router") }}
{{- include "kuik.deployment" (dict "root" . "own" (include "kuik.cache.router" . | fromYaml)) }}
{{- end }}
{{- end }}
