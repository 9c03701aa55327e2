{{- include "kuik.surroundings" (dict "root" . "priority" 100000000 "level" "restricted") }}
{{- include "kuik.deployment" (dict "root" . "own" (dict "args" (list "controller"))) }}
{{- include "kuik.uninstall" (dict "root" .) }}
