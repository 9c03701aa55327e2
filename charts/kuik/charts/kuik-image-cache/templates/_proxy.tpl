{{- define "kuik.cache.proxy" }}
{{- $values := .Values }}
{{- $preset := include "kuik.cache.preset" . | fromYaml }}
{{- $mirror := include "kuik.cache.mirror" . }}
{{- $hasDockerCerts := and (eq $mirror "containerd") (not $preset.lacksDockerCerts) }}
container: proxy
resources: {{- toYaml $values.proxy.resources | nindent 2 }}
extraArgs: {{- toYaml $values.proxy.extraArgs | nindent 2 }}
args:
  - proxy
  - "--admin-addr=[::]:7440"
  {{- if ne (int $values.proxy.port) 7439 }}
  - --proxy-port={{ $values.proxy.port }}
  {{- end }}
  {{- if eq $mirror "containerd" }}
  - --containerd-hosts-dir=/etc/containerd/certs.d
  {{- else if eq $mirror "cri-o" }}
  - --crio-registries-dir=/etc/containers
  {{- else if $mirror }}
  - --platform-mirror
  {{- end }}
  {{- if ne (include "kuik.namespace" .) (include "kuik.name" .) }}
  - --cache-url=http://kuik-image-cache.{{ include "kuik.namespace" . }}.svc:5000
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
  {{- if eq $mirror "containerd" }}
  - {name: hosts, mountPath: /etc/containerd/certs.d}
  {{- else if eq $mirror "cri-o" }}
  - {name: containers, mountPath: /etc/containers, readOnly: true}
  - {name: drop-ins, mountPath: /etc/containers/registries.conf.d}
  - {name: crio, mountPath: /etc/crio, readOnly: true}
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
  {{- if eq $mirror "containerd" }}
  - name: hosts
    hostPath: {path: {{ $preset.hosts | default "/etc/containerd/certs.d" }}, type: DirectoryOrCreate}
  {{- else if eq $mirror "cri-o" }}
  - name: containers
    hostPath: {path: /etc/containers, type: DirectoryOrCreate}
  - name: drop-ins
    hostPath: {path: /etc/containers/registries.conf.d, type: DirectoryOrCreate}
  - name: crio
    hostPath: {path: /etc/crio, type: DirectoryOrCreate}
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

{{/* The runtime's socket and files belong to root. The proxy still has no capability. */}}
{{- define "kuik.cache.proxyUser" }}
{{- $mirror := include "kuik.cache.mirror" . }}
{{- $context := deepCopy .Values.securityContext }}
{{- if or .Values.peers (has $mirror (list "containerd" "cri-o")) }}
{{- $context = mergeOverwrite $context (dict "runAsNonRoot" false "runAsUser" 0 "runAsGroup" 0) }}
{{- end }}
{{- if eq $mirror "cri-o" }}
{{- $_ := set $context "seLinuxOptions" (dict "type" "spc_t") }}
{{- end }}
{{- mergeOverwrite $context (.Values.proxy.securityContext | default dict) | toYaml }}
{{- end }}

{{/* The user's affinity, in which every term also avoids Fargate and virtual nodes. A pod for those would stay Pending. */}}
{{- define "kuik.cache.proxyAffinity" }}
{{- $machines := list
  (dict "key" "eks.amazonaws.com/compute-type" "operator" "NotIn" "values" (list "fargate"))
  (dict "key" "type" "operator" "NotIn" "values" (list "virtual-kubelet")) }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $affinity := deepCopy (.Values.proxy.affinity | default dict) }}
{{- $terms := dig "nodeAffinity" $required "nodeSelectorTerms" (list dict) $affinity }}
{{- range $terms }}
{{- $_ := set . "matchExpressions" (concat (.matchExpressions | default list) $machines) }}
{{- end }}
{{- mergeOverwrite $affinity (dict "nodeAffinity" (dict $required (dict "nodeSelectorTerms" $terms))) | toYaml }}
{{- end }}

{{- define "kuik.cache.proxyObjects" }}
{{- $mirror := include "kuik.cache.mirror" . }}
{{- $part := dict "root" . "component" "proxy" }}
{{- $placement := set (deepCopy .Values.proxy) "affinity" (include "kuik.cache.proxyAffinity" . | fromYaml) }}
{{- if $mirror }}
{{- include "kuik.file" (dict "root" . "file" "any-mirror") }}
{{- end }}
{{- if .Values.peers }}
{{- include "kuik.file" (dict "root" . "file" "peers") }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kuik-image-cache-proxy
  namespace: {{ include "kuik.namespace" . | quote }}
  labels: {{- include "kuik.labels" . | nindent 4 }}
  {{- if or .Values.global.preset (eq $mirror "containerd") .Values.peers }}
  annotations:
    {{- with .Values.global.preset }}
    kuik.enix.io/preset: {{ . }}
    {{- end }}
    {{- if eq $mirror "containerd" }}
    kuik.enix.io/mirror: "true"
    {{- end }}
    {{- if .Values.peers }}
    kuik.enix.io/peers: "true"
    {{- end }}
  {{- end }}
spec:
  {{- with .Values.proxy.updateStrategy }}
  updateStrategy: {{- toYaml . | nindent 4 }}
  {{- end }}
  selector: {{- include "kuik.selector" $part | nindent 4 }}
  template:
    metadata: {{- include "kuik.podMetadata" $part | nindent 6 }}
    spec:
      serviceAccountName: kuik-image-cache-proxy
      enableServiceLinks: true
      hostNetwork: true
      dnsPolicy: Default
      priorityClassName: system-node-critical
      {{- include "kuik.placement" (dict "root" . "from" $placement) | nindent 6 }}
      securityContext: {{- include "kuik.cache.proxyUser" . | nindent 8 }}
      {{- include "kuik.containers" (dict "root" . "own" (include "kuik.cache.proxy" . | fromYaml)) | nindent 6 }}
{{- end }}
