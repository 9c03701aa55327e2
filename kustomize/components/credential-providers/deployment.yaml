apiVersion: apps/v1
kind: Deployment
metadata:
  name: kuik-image-cache
  namespace: kuik-image-cache
spec:
  template:
    spec:
      containers:
        - name: controller
          env:
            - {name: KUIK_IMAGE_CREDENTIAL_PROVIDER_CONFIG, value: /providers/config}
            - {name: KUIK_IMAGE_CREDENTIAL_PROVIDER_BIN_DIR, value: /providers/bin}
          volumeMounts:
            - {name: provider-config, mountPath: /providers/config, readOnly: true}
            - {name: provider-programs, mountPath: /providers/bin, readOnly: true}
      volumes:
        - name: provider-config
          hostPath: {path: /etc/eks/image-credential-provider/config.json}
        - name: provider-programs
          hostPath: {path: /etc/eks/image-credential-provider, type: Directory}
