{{- define "kuik.failover.objects" }}
{{- include "kuik.surroundings" (dict "root" . "priority" 100000000 "level" "restricted") }}
{{- $args := prepend (include "kuik.cloudLogins" . | fromYamlArray) "controller" }}
{{- include "kuik.deployment" (dict "root" . "own" (dict "args" $args)) }}
{{- include "kuik.uninstall" (dict "root" .) }}
{{- end }}

{{- include "kuik.emit" (dict "root" . "template" "kuik.failover.objects") }}
