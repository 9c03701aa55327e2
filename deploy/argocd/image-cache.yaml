# Its health is that of its workloads, which are ready only when the controller can work.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: kuik-image-cache
  namespace: argocd
spec:
  project: default
  source:
    # Your copy of this repository.
    repoURL: https://git.example/platform/kuik
    targetRevision: main
    path: kustomize/overlays/image-cache/prod
    kustomize:
      images: ["kuik-image-cache=registry.example/kuik-image-cache:0.2.0"]
  destination:
    server: https://kubernetes.default.svc
    namespace: kuik-image-cache
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [ServerSideApply=true, RespectIgnoreDifferences=true]
  ignoreDifferences:
    - group: admissionregistration.k8s.io
      kind: MutatingWebhookConfiguration
      jqPathExpressions: [".webhooks[]?.clientConfig.caBundle"]
