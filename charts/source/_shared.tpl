{{/*
What the charts of all five controllers have in common. A template that takes a dictionary finds the chart's context
in it as `root`.
*/}}

{{/* The name of the controller's binary, its namespace and most of its objects. An alias would change .Chart.Name. */}}
{{- define "kuik.name" -}}
kuik-{{ index .Chart.Annotations "kuik.dev/controller" }}
{{- end }}

{{- define "kuik.labels" -}}
app.kubernetes.io/name: {{ include "kuik.name" . }}
app.kubernetes.io/part-of: kuik
{{- end }}

{{/* Takes `component`. */}}
{{- define "kuik.selector" -}}
matchLabels:
  app.kubernetes.io/name: {{ include "kuik.name" .root }}
  app.kubernetes.io/component: {{ .component }}
{{- end }}

{{- define "kuik.image" -}}
{{- $image := .Values.image }}
{{- $repository := $image.repository }}
{{- if not $repository }}
{{- $registry := required "set global.imageRegistry to the registry that has kuik's images" .Values.global.imageRegistry }}
{{- $repository = printf "%s/%s" (trimSuffix "/" (toString $registry)) (include "kuik.name" .) }}
{{- end }}
{{- $reference := printf "%s:%s" $repository ($image.tag | default .Chart.AppVersion) }}
{{- with $image.digest }}
{{- $reference = printf "%s@%s" $reference . }}
{{- end -}}
image: {{ $reference | quote }}
{{- with $image.pullPolicy }}
imagePullPolicy: {{ . }}
{{- end }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "kuik.user" -}}
runAsNonRoot: true
runAsUser: 65532
runAsGroup: 65532
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Takes `from`, which has a node selector, tolerations and an affinity. */}}
{{- define "kuik.placement" -}}
nodeSelector: {{- toYaml .from.nodeSelector | nindent 2 }}
{{- with .from.tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .from.affinity }}
affinity: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .root.Values.global.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes `component`. */}}
{{- define "kuik.podMetadata" -}}
labels:
  {{- include "kuik.labels" .root | nindent 2 }}
  app.kubernetes.io/component: {{ .component }}
  kube-image-keeper.enix.io/image-caching-policy: ignore
  {{- with .root.Values.podLabels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with .root.Values.podAnnotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/*
A pod's container and volumes. Takes `own`, which has what is particular to the workload: `container` (its name), `args`,
`extraArgs` and `resources`, and optionally `env`, `envFrom`, `ports`, `volumeMounts` and `volumes`.
*/}}
{{- define "kuik.containers" -}}
{{- $values := .root.Values }}
{{- $own := .own }}
{{- $authorities := $values.rootCertificateAuthorities }}
{{- $mounts := concat ($own.volumeMounts | default list) $values.extraVolumeMounts }}
{{- $volumes := concat ($own.volumes | default list) $values.extraVolumes }}
{{- if $authorities.secretName }}
{{- $mounts = append $mounts (dict "name" "authorities" "mountPath" "/authorities" "readOnly" true) }}
{{- $volumes = append $volumes (dict "name" "authorities" "secret" (dict "secretName" $authorities.secretName)) }}
{{- end -}}
containers:
  - name: {{ $own.container | default "controller" }}
    {{- include "kuik.image" .root | nindent 4 }}
    args:
      {{- toYaml $own.args | nindent 6 }}
      - --log-format={{ $values.logFormat }}
      {{- with $values.logLevel }}
      - {{ print "--log-level=" . | quote }}
      {{- end }}
      {{- range $values.global.insecureRegistries }}
      - {{ print "--insecure-registries=" . | quote }}
      {{- end }}
      {{- if $authorities.secretName }}
      {{- range $authorities.keys }}
      - {{ print "--root-certificate-authorities=/authorities/" . | quote }}
      {{- end }}
      {{- end }}
      {{- range $own.extraArgs }}
      - {{ . | quote }}
      {{- end }}
    {{- with concat ($own.env | default list) $values.env }}
    env: {{- toYaml . | nindent 6 }}
    {{- end }}
    {{- with $own.envFrom }}
    envFrom: {{- toYaml . | nindent 6 }}
    {{- end }}
    ports: {{- $own.ports | default (list (dict "name" "admin" "containerPort" 8080)) | toYaml | nindent 6 }}
    livenessProbe:
      httpGet: {path: /healthz, port: admin}
      {{- with $values.livenessProbe }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
    readinessProbe:
      httpGet: {path: /readyz, port: admin}
      {{- with $values.readinessProbe }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
    resources: {{- toYaml $own.resources | nindent 6 }}
    {{- with $mounts }}
    volumeMounts: {{- toYaml . | nindent 6 }}
    {{- end }}
{{- with $volumes }}
volumes: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/*
A Deployment, with its disruption budget. Takes `own` as above, which may also have `suffix`, `component`, `replicas`,
`strategy`, `securityContext` and `isSingle`. What it leaves out comes from the controller's values.
*/}}
{{- define "kuik.deployment" }}
{{- $root := .root }}
{{- $values := $root.Values }}
{{- $namespace := include "kuik.name" $root }}
{{- $own := deepCopy .own }}
{{- range $key := list "replicas" "resources" "extraArgs" }}
{{- if not (hasKey $own $key) }}
{{- $_ := set $own $key (get $values $key) }}
{{- end }}
{{- end }}
{{- $name := print $namespace ($own.suffix | default "") }}
{{- $part := dict "root" $root "component" ($own.component | default "controller") }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
  labels: {{- include "kuik.labels" $root | nindent 4 }}
spec:
  replicas: {{ $own.replicas }}
  {{- with $own.strategy }}
  strategy: {type: {{ . }}}
  {{- end }}
  selector: {{- include "kuik.selector" $part | nindent 4 }}
  template:
    metadata: {{- include "kuik.podMetadata" $part | nindent 6 }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      priorityClassName: {{ $values.priorityClassName | default $namespace | quote }}
      {{- include "kuik.placement" (dict "root" $root "from" $values) | nindent 6 }}
      {{- if not $own.isSingle }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {{- include "kuik.selector" $part | nindent 12 }}
      {{- end }}
      securityContext:
        {{- include "kuik.user" . | nindent 8 }}
        {{- with $own.securityContext }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- include "kuik.containers" (dict "root" $root "own" $own) | nindent 6 }}
{{- if and $values.disruptionBudget (not $own.isSingle) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
spec:
  maxUnavailable: 1
  {{- if eq $namespace "kuik-image-cache" }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  {{- end }}
  selector: {{- include "kuik.selector" $part | nindent 4 }}
{{- end }}
{{- end }}

{{/* The objects of one of the generated files. Takes `file`, and optionally more `rules` for the controller's ClusterRole. */}}
{{- define "kuik.file" }}
{{- $root := .root }}
{{- $rules := .rules | default list }}
{{- range $root.Files.Get (printf "files/%s.yaml" .file) | splitList "\n---\n" }}
{{- $object := fromYaml . }}
{{- $isOwn := eq $object.metadata.name (include "kuik.name" $root) }}
{{- if eq $object.kind "CustomResourceDefinition" }}
{{- $_ := set $object.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
{{- else if and $isOwn (eq $object.kind "ClusterRole") }}
{{- $_ := set $object "rules" (concat $object.rules $rules) }}
{{- else if and $isOwn (eq $object.kind "ServiceAccount") $root.Values.serviceAccountAnnotations }}
{{- $_ := set $object.metadata "annotations" $root.Values.serviceAccountAnnotations }}
{{- end }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}

{{/*
All that surrounds a controller's workloads. Takes its `priority` and its Pod Security `level`, and optionally the names
of more `ports` and more `rules`. The namespace and the definitions outlive the release, since deleting them would delete
what is in them.
*/}}
{{- define "kuik.surroundings" }}
{{- $root := .root }}
{{- $values := $root.Values }}
{{- $name := include "kuik.name" $root }}
{{- if $values.createNamespace }}
---
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $name }}
  labels:
    {{- include "kuik.labels" $root | nindent 4 }}
    pod-security.kubernetes.io/enforce: {{ .level }}
  annotations:
    helm.sh/resource-policy: keep
{{- end }}
{{- if $values.installCRDs }}
{{- include "kuik.file" (dict "root" $root "file" "crds") }}
{{- end }}
{{- $rules := .rules | default list }}
{{- if $values.customResources }}
{{- $rules = concat $rules ($root.Files.Get "files/custom-resources.yaml" | fromYamlArray) }}
{{- end }}
{{- include "kuik.file" (dict "root" $root "file" "base" "rules" $rules) }}
{{- if not $values.priorityClassName }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ $name }}
value: {{ .priority }}
{{- end }}
{{- if $values.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  namespace: {{ $name }}
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: admin
        {{- range .ports }}
        - port: {{ . }}
        {{- end }}
{{- end }}
{{- if eq $values.global.preset "openshift" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-scc
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:openshift:scc:{{ eq .level "privileged" | ternary "privileged" "nonroot-v2" }}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:serviceaccounts:{{ $name }}"}
{{- end }}
{{- end }}

{{/* Takes the `weight` of a hook. Lighter ones run first. */}}
{{- define "kuik.hookMetadata" -}}
name: {{ include "kuik.name" .root }}-uninstall
annotations:
  helm.sh/hook: pre-delete
  helm.sh/hook-weight: {{ .weight | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{/*
The Job that leaves no pod and no finalizer waiting for the controller, with rights that exist only while it runs. Takes
optionally its `rules` for the whole cluster, its `args`, and a `weight` that lets it run before the others.
*/}}
{{- define "kuik.uninstall" }}
{{- $root := .root }}
{{- $namespace := include "kuik.name" $root }}
{{- $name := print $namespace "-uninstall" }}
{{- $first := include "kuik.hookMetadata" (dict "root" $root "weight" 0) }}
{{- $local := list
  (dict "apiGroups" (list "apps") "resources" (list "deployments") "verbs" (list "list"))
  (dict "apiGroups" (list "apps") "resources" (list "deployments/scale") "verbs" (list "patch"))
  (dict "apiGroups" (list "") "resources" (list "pods") "verbs" (list "list"))
  (dict "apiGroups" (list "coordination.k8s.io") "resources" (list "leases") "verbs" (list "delete")) }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- $first | nindent 2 }}
  namespace: {{ $namespace }}
{{- range $kind, $rules := dict "Role" $local "ClusterRole" .rules }}
{{- if $rules }}
{{- $metadata := eq $kind "Role" | ternary (printf "%s\nnamespace: %s" $first $namespace) $first }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- $metadata | nindent 2 }}
rules: {{- toYaml $rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $namespace }}}
{{- end }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "kuik.hookMetadata" (dict "root" $root "weight" (.weight | default 2)) | nindent 2 }}
  namespace: {{ $namespace }}
spec:
  # Another attempt would restart once more the pod that the first has failed on.
  backoffLimit: 0
  template:
    metadata:
      labels:
        kube-image-keeper.enix.io/image-caching-policy: ignore
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      enableServiceLinks: false
      {{- include "kuik.placement" (dict "root" $root "from" $root.Values) | nindent 6 }}
      securityContext: {{- include "kuik.user" . | nindent 8 }}
      containers:
        - name: uninstall
          {{- include "kuik.image" $root | nindent 10 }}
          args: {{- prepend (.args | default list) "uninstall" | toYaml | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml $root.Values.resources | nindent 12 }}
{{- end }}
