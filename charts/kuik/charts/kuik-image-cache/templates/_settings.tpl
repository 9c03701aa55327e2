{{/* What each preset changes. The components under kustomize/components/presets do the same. */}}
{{- define "kuik.cache.presets" }}
aks: {cloud: azure}
eks: {cloud: aws}
bottlerocket: {cloud: aws, lacksMirror: true}
gke: {cloud: gcp, lacksMirror: true, webhookPort: 10250}
k3s:
  hosts: /var/lib/rancher/k3s/agent/etc/containerd/certs.d
  sockets: /run/k3s/containerd
  root: /var/lib/rancher/k3s/agent/containerd
rke2:
  hosts: /var/lib/rancher/rke2/agent/etc/containerd/certs.d
  sockets: /run/k3s/containerd
  root: /var/lib/rancher/rke2/agent/containerd
k0s: {sockets: /run/k0s, root: /var/lib/k0s/containerd}
talos: {hosts: /etc/cri/conf.d/hosts, lacksDockerCerts: true}
openshift: {lacksMirror: true, lacksPeers: true}
{{- end }}

{{/* This is empty unless the proxies are their runtimes' mirror. */}}
{{- define "kuik.cache.isMirror" }}
{{- if or .Values.mirror (eq .Values.mode "Mirror") }}true{{ end }}
{{- end }}

{{/* The chosen preset, as YAML. */}}
{{- define "kuik.cache.preset" }}
{{- $name := .Values.global.preset }}
{{- $preset := get (include "kuik.cache.presets" . | fromYaml) $name | default dict }}
{{- if and $preset.lacksMirror (include "kuik.cache.isMirror" .) }}
{{- fail (printf "the preset %s has no mirror: set mirror to false, and mode to OnFailure or Always" $name) }}
{{- end }}
{{- if and $preset.lacksPeers .Values.peers }}
{{- fail (printf "the preset %s has no containerd, which peers need" $name) }}
{{- end }}
{{- if and .Values.autoPullAhead (not .Values.peers) }}
{{- fail "autoPullAhead needs peers" }}
{{- end }}
{{- toYaml $preset }}
{{- end }}

{{/* By default it leaves a tenth of the volume to the downloads that are under way. */}}
{{- define "kuik.cache.storeLimit" }}
{{- $store := .Values.store }}
{{- if or $store.limit $store.s3.enabled }}
{{- $store.limit }}
{{- else }}
{{- $gibibytes := regexFind "^[0-9]+" $store.size | atoi | mul (hasSuffix "Ti" $store.size | ternary 1024 1) }}
{{- if lt $gibibytes 10 }}
{{- div (mul $gibibytes 1024 9) 10 }}Mi
{{- else }}
{{- div (mul $gibibytes 9) 10 }}Gi
{{- end }}
{{- end }}
{{- end }}

{{/* These four are items of lists, for the controller and the routers. */}}
{{- define "kuik.cache.webhookArgs" }}
{{- with (include "kuik.cache.preset" . | fromYaml).webhookPort }}
- "--webhook-addr=[::]:{{ . }}"
{{- end }}
{{- if .Values.webhook.certManager }}
- --webhook-cert-dir=/certificate
{{- end }}
{{- end }}

{{- define "kuik.cache.webhookPort" }}
- {name: webhook, containerPort: {{ (include "kuik.cache.preset" . | fromYaml).webhookPort | default 9443 }}}
{{- end }}

{{- define "kuik.cache.webhookMounts" }}
{{- if .Values.webhook.certManager }}
- {name: certificate, mountPath: /certificate}
{{- end }}
{{- end }}

{{- define "kuik.cache.webhookVolumes" }}
{{- if .Values.webhook.certManager }}
- {name: certificate, secret: {secretName: kuik-image-cache-issued}}
{{- end }}
{{- end }}
