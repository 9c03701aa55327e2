# Has cert-manager issue the image cache's webhook certificate, in place of the controller.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - certificate.yaml
patches:
  - target: {kind: MutatingWebhookConfiguration, name: "(zz-)?kuik-image-cache"}
    patch: |
      apiVersion: admissionregistration.k8s.io/v1
      kind: MutatingWebhookConfiguration
      metadata:
        name: kuik-image-cache
        annotations:
          cert-manager.io/inject-ca-from: kuik-image-cache/kuik-image-cache
  - target: {kind: Deployment, name: "kuik-image-cache(-router)?"}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --webhook-cert-dir=/certificate}
      - {op: add, path: /spec/template/spec/containers/0/volumeMounts/-, value: {name: certificate, mountPath: /certificate}}
      - {op: add, path: /spec/template/spec/volumes/-, value: {name: certificate, secret: {secretName: kuik-image-cache-issued}}}
