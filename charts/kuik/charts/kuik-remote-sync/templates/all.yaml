{{- define "kuik.sync.uninstallRules" }}
- {apiGroups: [config.porch.kpt.dev], resources: [remoterootsyncsets], verbs: [get, list, patch]}
{{- end }}

{{- include "kuik.surroundings" (dict "root" . "priority" 1000000 "level" "restricted") }}
{{- include "kuik.deployment" (dict "root" . "own" (dict "args" (list "controller"))) }}
{{- include "kuik.uninstall" (dict "root" . "rules" (include "kuik.sync.uninstallRules" . | fromYamlArray)) }}
