apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: kuik-image-cache
  namespace: kuik-image-cache
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: kuik-image-cache
  namespace: kuik-image-cache
spec:
  secretName: kuik-image-cache-issued
  dnsNames: [kuik-image-cache.kuik-image-cache.svc]
  issuerRef: {name: kuik-image-cache}
