{{- define "kuik.monitoring" }}
{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.enabled }}
{{- $file := .Files.Get "files/monitoring.yaml" }}
{{- with $monitoring.docsUrl }}
{{- $file = replace "https://kuik.example/docs" (trimSuffix "/" .) $file }}
{{- end }}
{{- range splitList "\n---\n" $file }}
{{- $object := fromYaml . }}
{{- $_ := set $object.metadata "namespace" $monitoring.namespace }}
{{- with $monitoring.labels }}
{{- $_ := set $object.metadata "labels" . }}
{{- end }}
{{- with $selector := $object.spec.namespaceSelector }}
{{- range $.Subcharts }}
{{- $_ := set $selector "matchNames" (append $selector.matchNames .Values.namespace | compact | uniq) }}
{{- end }}
{{- end }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
{{- if ($monitoring.dashboard).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: kuik-dashboard
  namespace: {{ $monitoring.namespace | quote }}
  labels: {{ $monitoring.dashboard.labels | default dict | toJson }}
  annotations: {{ $monitoring.dashboard.annotations | default dict | toJson }}
data:
  kuik.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
{{- end }}

{{- include "kuik.emit" (dict "root" . "template" "kuik.monitoring") }}
