{{/* What each preset changes. The components under kustomize/components/presets do the same. */}}
{{- define "kuik.cache.presets" }}
bottlerocket: {mirrorSetup: platform}
gke: {mirrorSetup: platform, webhookPort: 10250}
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
openshift: {mirrorSetup: cri-o, lacksPeers: true}
{{- end }}

{{/* How the proxies become their runtimes' mirror: containerd, cri-o or platform. It is empty if they do not. */}}
{{- define "kuik.cache.mirror" }}
{{- if or .Values.mirror (eq .Values.mode "Mirror") }}
{{- $setup := .Values.mirrorSetup | default (include "kuik.cache.preset" . | fromYaml).mirrorSetup | default "containerd" }}
{{- if and (eq $setup "cri-o") (has .Values.mode (list "Mirror" "Never")) }}
{{- fail "CRI-O's mirror serves no private image, so it needs rewriting behind it: set mirror to true, and mode to OnFailure" }}
{{- end }}
{{- $setup }}
{{- end }}
{{- end }}

{{/* The chosen preset, as YAML. */}}
{{- define "kuik.cache.preset" }}
{{- $name := .Values.global.preset | default "" }}
{{- $preset := get (include "kuik.cache.presets" . | fromYaml) $name | default dict }}
{{- if and $preset.lacksPeers .Values.peers }}
{{- fail (printf "the preset %s has no containerd, which peers need" $name) }}
{{- end }}
{{- if and .Values.peers (eq (int .Values.proxy.port) 7441) (not .Values.proxy.extraArgs) }}
{{- fail "proxy.port is 7441, on which peers listen" }}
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
