# Its health is that of its workloads, which are ready only when the controller can work.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: kuik-tag-policy
  namespace: argocd
spec:
  project: default
  source:
    # Your copy of this repository.
    repoURL: https://git.example/platform/kuik
    targetRevision: main
    path: kustomize/overlays/tag-policy/prod
    kustomize:
      images: ["kuik-tag-policy=registry.example/kuik-tag-policy:0.2.0"]
  destination:
    server: https://kubernetes.default.svc
    namespace: kuik-tag-policy
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [ServerSideApply=true]
