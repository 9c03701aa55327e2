apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../image-cache/prod
  - ../tag-policy/prod
  - ../image-failover/prod
  - ../node-eraser/prod
  - ../remote-sync/prod
