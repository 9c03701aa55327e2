# The rules that every installation has. Pod templates need no path: a rule's kind is enough.
# kustomize/components/custom-resources has the permission to read each of these kinds.
- group: monitoring.coreos.com
  kinds: [Prometheus, PrometheusAgent, Alertmanager, ThanosRuler]
  images:
    - $.spec.image
    - $.spec.thanos.image
    - $.spec.initContainers[*].image
    - $.spec.volumes[*].image.reference
  pullSecrets: $.spec.imagePullSecrets[*].name
  serviceAccountName: $.spec.serviceAccountName
  podLabels: $.spec.podMetadata.labels
- group: postgresql.cnpg.io
  kinds: [Cluster]
  images:
    - $.spec.imageName
    # The operator reports here what it has taken from a catalog, or from its own default.
    - $.status.image
    - $.spec.postgresql.extensions[*].image.reference
  pullSecrets: $.spec.imagePullSecrets[*].name
  podLabels: $.spec.inheritedMetadata.labels
- group: postgresql.cnpg.io
  kinds: [Pooler]
  images: [$.spec.pgbouncer.image]
  pullSecrets: $.spec.template.spec.imagePullSecrets[*].name
  podLabels: $.spec.template.metadata.labels
- group: argoproj.io
  kinds: [Rollout, AnalysisTemplate]
- group: tekton.dev
  kinds: [Task, Pipeline]
  images:
    - $.spec..steps[*].image
    - $.spec..stepTemplate.image
    - $.spec..sidecars[*].image
- group: tekton.dev
  kinds: [StepAction]
  images: [$.spec.image]
- group: serving.knative.dev
  kinds: [Service]
