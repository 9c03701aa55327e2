{{- define "kuik.sync.uninstallRules" }}
- {apiGroups: [config.porch.kpt.dev], resources: [remoterootsyncsets], verbs: [get, list, patch]}
{{- end }}

{{- define "kuik.sync.objects" }}
{{- include "kuik.surroundings" (dict "root" . "priority" 1000000 "level" "restricted") }}
{{- $args := prepend (include "kuik.cloudLogins" . | fromYamlArray) "controller" }}
{{- include "kuik.deployment" (dict "root" . "own" (dict "args" $args)) }}
{{- include "kuik.uninstall" (dict "root" . "rules" (include "kuik.sync.uninstallRules" . | fromYamlArray)) }}
{{- end }}

{{- include "kuik.emit" (dict "root" . "template" "kuik.sync.objects") }}
