{{- define "kuik.cache.controller" }}
{{- $values := .Values }}
{{- $s3 := $values.store.s3 }}
{{- $providers := $values.credentialProviders }}
{{- if $s3.enabled }}
envFrom:
  - {prefix: KUIK_S3_, secretRef: {name: {{ $s3.secretName | quote }}}}
{{- else }}
# A store on disk belongs to one process.
isSingle: true
replicas: 1
{{- end }}
securityContext: {fsGroup: 65532, fsGroupChangePolicy: OnRootMismatch}
args:
  - controller
  {{- with include "kuik.cache.storeLimit" . }}
  - {{ print "--store-limit=" . | quote }}
  {{- end }}
  {{- if include "kuik.cache.mirror" . }}
  - --runtime-mirror
  {{- end }}
  {{- if eq $values.mode "Always" }}
  - --rewrite-policy=Always
  {{- else if has $values.mode (list "Never" "Mirror") }}
  - --rewrite-images=false
  {{- if not (include "kuik.cache.mirror" .) }}
  - --runtime-mirror=false
  {{- end }}
  {{- end }}
  {{- with $values.backgroundBandwidth }}
  - {{ print "--background-bandwidth=" . | quote }}
  {{- end }}
  {{- with $values.namespaceLimit }}
  - {{ print "--namespace-limit=" . | quote }}
  {{- end }}
  {{- with $values.holdMovedTags }}
  {{- if and (or .minimumAge .publicKeys) (not .repositories) }}
  {{- fail "holdMovedTags.repositories is empty, so no tag would be held: name some, or use .* for all" }}
  {{- end }}
  {{- range .repositories }}
  - {{ print "--hold-moved-tags=" . | quote }}
  {{- end }}
  {{- with .minimumAge }}
  - {{ print "--hold-minimum-age=" . | quote }}
  {{- end }}
  {{- range .publicKeys }}
  - {{ print "--hold-public-key=" . | quote }}
  {{- end }}
  {{- end }}
  {{- range $flag, $isOn := dict "serve-refused-logins" $values.serveRefusedLogins "peers" $values.peers "auto-pull-ahead" $values.autoPullAhead "ignore-pull-policy-always" $values.ignorePullPolicyAlways "protect-kube-system" $values.protectKubeSystem }}
  {{- if $isOn }}
  - --{{ $flag }}
  {{- end }}
  {{- end }}
  {{- range $flag, $items := dict "arch" $values.architectures "ignore-namespaces" $values.ignoreNamespaces "ignore-images" $values.ignoreImages "accept-images" $values.acceptImages }}
  {{- range $items }}
  - {{ printf "--%s=%v" $flag . | quote }}
  {{- end }}
  {{- end }}
  {{- with $values.expiryDelay }}
  - {{ print "--expiry-delay=" . | quote }}
  {{- end }}
  {{- if ne (int $values.proxy.port) 7439 }}
  - --proxy-port={{ $values.proxy.port }}
  {{- end }}
  {{- with $values.updateInterval }}
  - {{ print "--update-interval=" . | quote }}
  {{- end }}
  {{- if eq $values.global.preset "openshift" }}
  - --ignore-namespaces=openshift,openshift-*
  {{- end }}
  {{- include "kuik.cloudLogins" . | nindent 2 }}
  {{- include "kuik.cache.webhookArgs" . | nindent 2 }}
env:
  {{- if $s3.enabled }}
  - name: KUIK_STORE
    valueFrom:
      secretKeyRef: {name: {{ $s3.secretName | quote }}, key: KUIK_STORE}
  - {name: TMPDIR, value: /var/lib/kuik}
  {{- end }}
  {{- if $providers.enabled }}
  - {name: KUIK_IMAGE_CREDENTIAL_PROVIDER_CONFIG, value: /providers/config}
  - {name: KUIK_IMAGE_CREDENTIAL_PROVIDER_BIN_DIR, value: /providers/bin}
  {{- end }}
ports:
  - {name: admin, containerPort: 8080}
  - {name: pull, containerPort: 5000}
  {{- include "kuik.cache.webhookPort" . | nindent 2 }}
volumeMounts:
  - {name: store, mountPath: /var/lib/kuik}
  {{- if $providers.enabled }}
  - {name: provider-config, mountPath: /providers/config, readOnly: true}
  - {name: provider-programs, mountPath: /providers/bin, readOnly: true}
  {{- end }}
  {{- include "kuik.cache.webhookMounts" . | nindent 2 }}
volumes:
  - name: store
    {{- if $s3.enabled }}
    emptyDir: {}
    {{- else }}
    persistentVolumeClaim: {claimName: {{ $values.store.existingClaim | default "kuik-image-cache" | quote }}}
    {{- end }}
  {{- if $providers.enabled }}
  - {name: provider-config, hostPath: {path: {{ $providers.config | quote }}}}
  - {name: provider-programs, hostPath: {path: {{ $providers.binDir | quote }}, type: Directory}}
  {{- end }}
  {{- include "kuik.cache.webhookVolumes" . | nindent 2 }}
{{- end }}

{{- define "kuik.cache.controllerObjects" }}
{{- include "kuik.surroundings" (dict "root" . "priority" 100000000 "level" "privileged" "ports" (list "pull" "webhook") "accounts" (list "-proxy" "-router")) }}
{{- include "kuik.deployment" (dict "root" . "own" (include "kuik.cache.controller" . | fromYaml)) }}
---
apiVersion: v1
kind: Service
metadata:
  name: kuik-image-cache
  namespace: {{ include "kuik.namespace" . | quote }}
  labels: {{- include "kuik.labels" . | nindent 4 }}
spec:
  # Each port finds its pods by name: `webhook` the controller and the routers, `pull` the controller alone.
  selector:
    app.kubernetes.io/name: kuik-image-cache
  ports:
    - {name: pull, port: 5000, targetPort: pull}
    - {name: webhook, port: 443, targetPort: webhook}
{{- if not (or .Values.store.s3.enabled .Values.store.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kuik-image-cache
  namespace: {{ include "kuik.namespace" . | quote }}
  labels: {{- include "kuik.labels" . | nindent 4 }}
  annotations:
    # It may hold the last copy of an image.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.store.storageClass }}
  storageClassName: {{ . | quote }}
  {{- end }}
  resources:
    requests:
      storage: {{ .Values.store.size }}
{{- end }}
{{- end }}
