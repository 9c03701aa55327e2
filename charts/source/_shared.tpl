{{/*
What the charts of all five controllers have in common. A template that takes a dictionary finds the chart's context
in it as `root`.
*/}}

{{/* The name of the controller's binary, its usual namespace and most of its objects. An alias would change .Chart.Name. */}}
{{- define "kuik.name" -}}
kuik-{{ index .Chart.Annotations "kuik.dev/controller" }}
{{- end }}

{{- define "kuik.namespace" -}}
{{ .Values.namespace | default (include "kuik.name" .) }}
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
securityContext: {{- toYaml .Values.containerSecurityContext | nindent 2 }}
{{- end }}

{{/* Takes `from`, which has a node selector, tolerations and an affinity. */}}
{{- define "kuik.placement" -}}
nodeSelector: {{- toYaml .from.nodeSelector | nindent 2 }}
{{- with concat (.from.tolerations | default list) (.root.Values.global.tolerations | default list) | uniq }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .from.affinity }}
affinity: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .root.Values.global.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - {{ kindIs "map" . | ternary . (dict "name" .) | toJson }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes `component`, and optionally more `labels`. The selectors' labels cannot be replaced. */}}
{{- define "kuik.podMetadata" -}}
{{- $labels := include "kuik.labels" .root | fromYaml }}
{{- $_ := set $labels "app.kubernetes.io/component" .component }}
{{- $_ := set $labels "kube-image-keeper.enix.io/image-caching-policy" "ignore" -}}
labels: {{- merge $labels (.root.Values.podLabels | default dict) (.labels | default dict) | toYaml | nindent 2 }}
{{- with .root.Values.podAnnotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* The flag by which a controller logs in to the registries of its preset's cloud, as an item of a list. */}}
{{- define "kuik.cloudLogins" }}
{{- with get (dict "aks" "azure" "bottlerocket" "aws" "eks" "aws" "gke" "gcp") (.Values.global.preset | default "") }}
- --cloud-logins={{ . }}
{{- end }}
{{- end }}

{{/* The controller's `env`, after those of the global proxy variables that it does not name. */}}
{{- define "kuik.env" }}
{{- $own := .Values.env | default list }}
{{- $names := list }}
{{- range $own }}
{{- $names = append $names (lower .name) }}
{{- end }}
{{- $env := list }}
{{- range $name := list "http_proxy" "https_proxy" "no_proxy" }}
{{- $value := get $.Values.global $name }}
{{- if and $value (not (has $name $names)) }}
{{- $env = append $env (dict "name" (upper $name) "value" $value) }}
{{- end }}
{{- end }}
{{- concat $env $own | toYaml }}
{{- end }}

{{/* The controller's own authorities or else the global ones: their `keys`, and the `volume` that holds only those. */}}
{{- define "kuik.authorities" }}
{{- $own := .Values.rootCertificateAuthorities | default dict }}
{{- $chosen := include "kuik.isSet" $own | empty | ternary .Values.global.rootCertificateAuthorities $own | default dict }}
{{- if and $chosen.secretName $chosen.configMapName }}
{{- fail "rootCertificateAuthorities takes secretName or configMapName, and not both" }}
{{- end }}
{{- if include "kuik.isSet" $chosen }}
{{- $items := list }}
{{- range $chosen.keys | default nil | required "rootCertificateAuthorities.keys is empty" | uniq }}
{{- $items = append $items (dict "key" . "path" .) }}
{{- end }}
keys: {{ uniq $chosen.keys | toJson }}
volume:
  name: authorities
  {{- if $chosen.secretName }}
  secret: {{ dict "secretName" $chosen.secretName "items" $items | toJson }}
  {{- else }}
  configMap: {{ dict "name" $chosen.configMapName "items" $items | toJson }}
  {{- end }}
{{- end }}
{{- end }}

{{/*
A pod's container and volumes. Takes `own`, which has what is particular to the workload: `container` (its name), `args`,
`extraArgs` and `resources`, and optionally `env`, `envFrom`, `ports`, `volumeMounts` and `volumes`.
*/}}
{{- define "kuik.containers" -}}
{{- $values := .root.Values }}
{{- $own := .own }}
{{- $authorities := include "kuik.authorities" .root | fromYaml }}
{{- $mounts := concat ($own.volumeMounts | default list) ($values.extraVolumeMounts | default list) }}
{{- $volumes := concat ($own.volumes | default list) ($values.extraVolumes | default list) }}
{{- with $authorities.volume }}
{{- $mounts = append $mounts (dict "name" .name "mountPath" "/authorities" "readOnly" true) }}
{{- $volumes = append $volumes . }}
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
      {{- range $authorities.keys }}
      - {{ print "--root-certificate-authorities=/authorities/" . | quote }}
      {{- end }}
      {{- if eq $values.global.preset "openshift" }}
      - --root-certificate-authorities=/var/run/secrets/kubernetes.io/serviceaccount/service-ca.crt
      {{- end }}
      {{- range $own.extraArgs }}
      - {{ . | quote }}
      {{- end }}
    {{- with concat ($own.env | default list) (include "kuik.env" .root | fromYamlArray) }}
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
`securityContext` and `isSingle`. What it leaves out comes from the controller's values.
*/}}
{{- define "kuik.deployment" }}
{{- $root := .root }}
{{- $values := $root.Values }}
{{- $controller := include "kuik.name" $root }}
{{- $namespace := include "kuik.namespace" $root | quote }}
{{- $own := deepCopy .own }}
{{- range $key := list "replicas" "resources" "extraArgs" }}
{{- if not (hasKey $own $key) }}
{{- $_ := set $own $key (get $values $key) }}
{{- end }}
{{- end }}
{{- $name := print $controller ($own.suffix | default "") }}
{{- $part := dict "root" $root "component" ($own.component | default "controller") }}
{{- if and (eq $values.global.preset "aks") (not $own.suffix) }}
{{- $_ := set $part "labels" (dict "azure.workload.identity/use" "true") }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
  labels: {{- include "kuik.labels" $root | nindent 4 }}
spec:
  replicas: {{ $own.replicas }}
  {{- if or $own.isSingle (eq ($values.strategy).type "Recreate") }}
  strategy: {type: Recreate}
  {{- else }}
  {{- /* Helm can remove only a field that it has set, and a later Recreate must have no rollingUpdate. */}}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ mergeOverwrite (dict "maxSurge" "25%" "maxUnavailable" "25%") (($values.strategy).rollingUpdate | default dict) | toJson }}
  {{- end }}
  selector: {{- include "kuik.selector" $part | nindent 4 }}
  template:
    metadata: {{- include "kuik.podMetadata" $part | nindent 6 }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      priorityClassName: {{ $values.priorityClassName | default $controller | quote }}
      {{- include "kuik.placement" (dict "root" $root "from" $values) | nindent 6 }}
      {{- if not $own.isSingle }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {{- include "kuik.selector" $part | nindent 12 }}
      {{- end }}
      securityContext: {{- mergeOverwrite ($own.securityContext | default dict) $values.securityContext | toYaml | nindent 8 }}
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
  {{- if eq $controller "kuik-image-cache" }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  {{- end }}
  selector: {{- include "kuik.selector" $part | nindent 4 }}
{{- end }}
{{- end }}

{{/* The objects of one of the generated files. Takes `file`, and optionally more `rules` for the controller's ClusterRole. */}}
{{- define "kuik.file" }}
{{- $root := .root }}
{{- $rules := .rules | default list }}
{{- $namespace := include "kuik.namespace" $root }}
{{- range $root.Files.Get (printf "files/%s.yaml" .file) | splitList "\n---\n" }}
{{- $object := fromYaml . }}
{{- $isOwn := eq $object.metadata.name (include "kuik.name" $root) }}
{{- range append ($object.subjects | default list) $object.metadata }}
{{- if eq (.namespace | default "") (include "kuik.name" $root) }}
{{- $_ := set . "namespace" $namespace }}
{{- end }}
{{- end }}
{{- if eq $object.kind "Certificate" }}
{{- $_ := set $object.spec "dnsNames" (list (printf "%s.%s.svc" $object.metadata.name $namespace)) }}
{{- else if eq $object.kind "CustomResourceDefinition" }}
{{- $_ := set $object.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
{{- else if and $isOwn (eq $object.kind "ClusterRole") }}
{{- $_ := set $object "rules" (concat $object.rules $rules) }}
{{- else if and $isOwn (eq $object.kind "ServiceAccount") $root.Values.serviceAccountAnnotations }}
{{- $_ := set $object.metadata "annotations" (deepCopy $root.Values.serviceAccountAnnotations) }}
{{- end }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}

{{/*
This is empty unless the chart makes the controller's namespace. It leaves alone one that somebody else has made, or that
Helm 3 is about to make for the release. Under `helm template`, no lookup finds anything, and the values alone decide.
*/}}
{{- define "kuik.makesNamespace" }}
{{- $name := include "kuik.namespace" . }}
{{- $isWanted := and .Values.createNamespace (eq $name (include "kuik.name" .)) }}
{{- $isReleases := eq $name .Release.Namespace }}
{{- $found := lookup "v1" "Namespace" "" $name }}
{{- if $found }}
{{- if and $isWanted (eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $found) .Release.Name) }}true{{ end }}
{{- else if not (lookup "v1" "Namespace" "" "kube-system") }}
{{- if $isWanted }}true{{ end }}
{{- else if $isWanted }}
{{- if not (and $isReleases (semverCompare "<4.0.0-0" .Capabilities.HelmVersion.Version)) }}true{{ end }}
{{- else if and .Values.namespace (not $isReleases) }}
{{- fail (printf "%s has namespace: %s, which does not exist; create it first" .Chart.Name $name) }}
{{- end }}
{{- end }}

{{/*
All that surrounds a controller's workloads. Takes its `priority` and its Pod Security `level`, and optionally the names
of more `ports`, the suffixes of more `accounts`, and more `rules`. The namespace and the definitions outlive the release,
since deleting them would delete what is in them.
*/}}
{{- define "kuik.surroundings" }}
{{- $root := .root }}
{{- $values := $root.Values }}
{{- $name := include "kuik.name" $root }}
{{- $namespace := include "kuik.namespace" $root }}
{{- if include "kuik.makesNamespace" $root }}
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
  namespace: {{ $namespace | quote }}
spec:
  {{- if eq $namespace $name }}
  podSelector: {}
  {{- else }}
  podSelector:
    matchLabels: {{- include "kuik.labels" $root | nindent 6 }}
  {{- end }}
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
  {{- if eq $namespace $name }}
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:serviceaccounts:{{ $name }}"}
  {{- else }}
  {{- /* The other accounts of a shared namespace must not get these rights. */}}
  {{- range concat (list "" "-uninstall") (.accounts | default list) }}
  - {kind: ServiceAccount, name: {{ $name }}{{ . }}, namespace: {{ $namespace | quote }}}
  {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes the `weight` of a hook. Lighter ones run first. */}}
{{- define "kuik.hookMetadata" -}}
name: {{ include "kuik.name" .root }}-uninstall
annotations:
  helm.sh/hook: pre-delete
  helm.sh/hook-weight: {{ .weight | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
  helm.sh/hook-output-log-policy: hook-failed
{{- end }}

{{/*
The Job that leaves no pod and no finalizer waiting for the controller, with rights that exist only while it runs. Takes
optionally its `rules` for the whole cluster, its `args`, and a `weight` that lets it run before the others.
*/}}
{{- define "kuik.uninstall" }}
{{- $root := .root }}
{{- $namespace := include "kuik.namespace" $root | quote }}
{{- $controller := include "kuik.name" $root }}
{{- $name := print $controller "-uninstall" }}
{{- $first := include "kuik.hookMetadata" (dict "root" $root "weight" 0) }}
{{- $local := list
  (dict "apiGroups" (list "apps") "resources" (list "deployments") "verbs" (list "list"))
  (dict "apiGroups" (list "apps") "resources" (list "deployments") "resourceNames" (list $controller (print $controller "-router")) "verbs" (list "get" "patch"))
  (dict "apiGroups" (list "") "resources" (list "pods") "verbs" (list "list"))
  (dict "apiGroups" (list "coordination.k8s.io") "resources" (list "leases") "resourceNames" (list $controller (print $controller "-router")) "verbs" (list "delete")) }}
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
  # If Helm is interrupted, a Job whose pod cannot start must not stop the controller days later.
  activeDeadlineSeconds: 3600
  ttlSecondsAfterFinished: 600
  template:
    metadata:
      labels:
        kube-image-keeper.enix.io/image-caching-policy: ignore
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      enableServiceLinks: false
      {{- include "kuik.placement" (dict "root" $root "from" $root.Values) | nindent 6 }}
      securityContext: {{- toYaml $root.Values.securityContext | nindent 8 }}
      containers:
        - name: uninstall
          {{- include "kuik.image" $root | nindent 10 }}
          args: {{- prepend (.args | default list) "uninstall" | toYaml | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml $root.Values.resources | nindent 12 }}
{{- end }}
