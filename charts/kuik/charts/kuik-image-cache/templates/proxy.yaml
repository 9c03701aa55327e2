{{- define "kuik.cache.proxy" }}
{{- $values := .Values }}
{{- $preset := include "kuik.cache.preset" . | fromYaml }}
{{- $isMirror := include "kuik.cache.isMirror" . }}
{{- $hasDockerCerts := and $isMirror (not $preset.lacksDockerCerts) }}
container: proxy
resources: {{- toYaml $values.proxy.resources | nindent 2 }}
extraArgs: {{- toYaml $values.proxy.extraArgs | nindent 2 }}
args:
  - proxy
  - "--admin-addr=[::]:7440"
  {{- if ne (int $values.proxy.port) 7439 }}
  - --proxy-port={{ $values.proxy.port }}
  {{- end }}
  {{- if $isMirror }}
  - --containerd-hosts-dir=/etc/containerd/certs.d
  {{- end }}
  {{- if $values.peers }}
  - --containerd-socket=/run/containerd/containerd.sock
  {{- end }}
env:
  - {name: KUIK_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
  {{- if $values.peers }}
  - {name: KUIK_NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
  {{- end }}
ports:
  - {name: admin, containerPort: 7440}
volumeMounts:
  - {name: token, mountPath: /var/run/secrets/kuik, readOnly: true}
  {{- if $isMirror }}
  - {name: hosts, mountPath: /etc/containerd/certs.d}
  {{- end }}
  {{- if $hasDockerCerts }}
  - {name: docker-certs, mountPath: /etc/docker/certs.d, readOnly: true}
  {{- end }}
  {{- if $values.peers }}
  - {name: containerd, mountPath: /run/containerd, readOnly: true, mountPropagation: HostToContainer}
  - {name: content, mountPath: /var/lib/containerd/io.containerd.content.v1.content, readOnly: true}
  - {name: scratch, mountPath: /var/cache/kuik}
  {{- end }}
volumes:
  - name: token
    projected:
      sources:
        - serviceAccountToken: {path: token, audience: kuik-image-cache, expirationSeconds: 3600}
  {{- if $isMirror }}
  - name: hosts
    hostPath: {path: {{ $preset.hosts | default "/etc/containerd/certs.d" }}, type: DirectoryOrCreate}
  {{- end }}
  {{- if $hasDockerCerts }}
  - name: docker-certs
    hostPath: {path: /etc/docker/certs.d, type: DirectoryOrCreate}
  {{- end }}
  {{- if $values.peers }}
  - name: containerd
    hostPath: {path: {{ $preset.sockets | default "/run/containerd" }}, type: DirectoryOrCreate}
  - name: content
    hostPath:
      path: {{ $preset.root | default "/var/lib/containerd" }}/io.containerd.content.v1.content
      type: DirectoryOrCreate
  - {name: scratch, emptyDir: {}}
  {{- end }}
{{- end }}

{{- $isMirror := include "kuik.cache.isMirror" . }}
{{- $part := dict "root" . "component" "proxy" }}
{{- if $isMirror }}
{{- include "kuik.file" (dict "root" . "file" "runtime-mirror") }}
{{- end }}
{{- if .Values.peers }}
{{- include "kuik.file" (dict "root" . "file" "peers") }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kuik-image-cache-proxy
  namespace: kuik-image-cache
  labels: {{- include "kuik.labels" . | nindent 4 }}
  {{- if or .Values.global.preset $isMirror .Values.peers }}
  annotations:
    {{- with .Values.global.preset }}
    kuik.enix.io/preset: {{ . }}
    {{- end }}
    {{- if $isMirror }}
    kuik.enix.io/mirror: "true"
    {{- end }}
    {{- if .Values.peers }}
    kuik.enix.io/peers: "true"
    {{- end }}
  {{- end }}
spec:
  selector: {{- include "kuik.selector" $part | nindent 4 }}
  template:
    metadata: {{- include "kuik.podMetadata" $part | nindent 6 }}
    spec:
      serviceAccountName: kuik-image-cache-proxy
      enableServiceLinks: true
      hostNetwork: true
      dnsPolicy: Default
      priorityClassName: system-node-critical
      {{- include "kuik.placement" (dict "root" . "from" .Values.proxy) | nindent 6 }}
      securityContext:
        {{- if or $isMirror .Values.peers }}
        # containerd's socket and files belong to root. The proxy still has no capability.
        runAsNonRoot: false
        runAsUser: 0
        runAsGroup: 0
        seccompProfile: {type: RuntimeDefault}
        {{- else }}
        {{- include "kuik.user" . | nindent 8 }}
        {{- end }}
      {{- include "kuik.containers" (dict "root" . "own" (include "kuik.cache.proxy" . | fromYaml)) | nindent 6 }}
