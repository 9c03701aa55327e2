# Three replicas of the cache on one bucket. The Secret kuik-image-cache-s3, which you create, has KUIK_STORE
# (s3://BUCKET/PREFIX), and whichever of AWS_REGION, AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY apply.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - budget.yaml
patches:
  - path: deployment.yaml
  - target: {kind: Deployment, name: kuik-image-cache}
    patch: |
      - {op: test, path: /spec/template/spec/containers/0/args/1, value: --store-limit=45Gi}
      - {op: remove, path: /spec/template/spec/containers/0/args/1}
  - patch: |
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: kuik-image-cache, namespace: kuik-image-cache}
      $patch: delete
