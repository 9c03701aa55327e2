apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kuik-image-cache-proxy
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kuik-image-cache
      app.kubernetes.io/component: proxy
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kuik-image-cache
        app.kubernetes.io/component: proxy
        app.kubernetes.io/part-of: kuik
        kube-image-keeper.enix.io/image-caching-policy: ignore
    spec:
      serviceAccountName: kuik-image-cache-proxy
      # A Service variable gives the cache's address while both cluster DNS and the API server are away.
      enableServiceLinks: true
      # The runtime dials the node's loopback, and some network plugins have no host ports.
      hostNetwork: true
      # Registries are looked up as the node's runtime would. The cache is dialled by its cluster IP.
      dnsPolicy: Default
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      # A pod for Fargate or a virtual node would stay Pending, and no rollout would end.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
                  - {key: type, operator: NotIn, values: [virtual-kubelet]}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: proxy
          image: kuik-image-cache
          args: [proxy, "--admin-addr=[::]:7440"]
          env:
            - name: KUIK_NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          ports:
            - {name: admin, containerPort: 7440}
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            # Routing goes by this.
            periodSeconds: 2
          resources:
            requests: {cpu: 10m, memory: 24Mi}
            limits: {memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /var/run/secrets/kuik, readOnly: true}
      volumes:
        # Proves this node to the cache. The API server does not take it.
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token, audience: kuik-image-cache, expirationSeconds: 3600}
