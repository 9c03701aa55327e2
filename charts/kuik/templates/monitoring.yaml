{{- if .Values.monitoring.enabled }}
{{- range .Files.Get "files/monitoring.yaml" | splitList "\n---\n" }}
{{- $object := fromYaml . }}
{{- $_ := set $object.metadata "namespace" $.Values.monitoring.namespace }}
{{- with $.Values.monitoring.labels }}
{{- $_ := set $object.metadata "labels" . }}
{{- end }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
