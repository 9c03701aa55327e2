# Every value of the charts. `cargo xtask generate` writes each chart's values.yaml and schema from this, and
# docs/values.md. A value has the type of its default.

# All six charts have these.
global:
  - key: global.imageRegistry
    default: ""
    about: Where kuik's own images are, such as registry.example/platform. Set this, or each image.repository.
  - key: global.imagePullSecrets
    default: []
    about: The names of pull secrets for those images. Each controller's namespace must have them.
  - key: global.preset
    default: ""
    allowed: ["", aks, bottlerocket, eks, gke, k0s, k3s, kind, openshift, rke2, talos]
    about: The distribution, as kubectl kuik doctor names it.
  - key: global.insecureRegistries
    default: []
    about: Registries whose certificate is not checked, and that may speak plain HTTP.

# The chart of each controller has these. A later entry for the same key replaces one.
controller:
  - {key: enabled, default: true, about: Whether the chart of all five installs this controller.}
  - {key: image.repository, default: "", about: The image without its tag. By default it is in global.imageRegistry.}
  - {key: image.tag, default: "", about: By default the chart's appVersion.}
  - {key: image.digest, default: "", pattern: "^(sha256:[0-9a-f]{64})?$", about: Pins the image.}
  - {key: image.pullPolicy, default: "", allowed: ["", Always, IfNotPresent, Never], about: By default that of Kubernetes.}
  - {key: createNamespace, default: true, about: "Whether the controller's namespace is made, with its Pod Security label."}
  - {key: installCRDs, default: true, about: Whether its CustomResourceDefinitions are installed and upgraded.}
  - {key: replicas, default: 2, about: "One leads, and the others stand by."}
  - {key: logFormat, default: json, allowed: [json, text], about: How log lines are written.}
  - {key: logLevel, default: "", about: "A level such as debug, or a filter. By default info."}
  - {key: extraArgs, default: [], about: "More flags for the controller, from the reference."}
  - {key: env, default: [], about: "More environment variables for all its pods, such as HTTPS_PROXY."}
  - key: resources
    default: {requests: {cpu: 10m, memory: 32Mi}, limits: {memory: 256Mi}}
    about: Those of the controller.
  - {key: nodeSelector, default: {kubernetes.io/os: linux}, about: That of the controller.}
  - {key: tolerations, default: [], about: Those of the controller.}
  - {key: affinity, default: {}, about: That of the controller.}
  - {key: priorityClassName, default: "", about: By default the chart makes a class for the controller.}
  - {key: podLabels, default: {}, about: More labels for all its pods.}
  - {key: podAnnotations, default: {}, about: Annotations for all its pods.}
  - {key: serviceAccountAnnotations, default: {}, about: "Those of the controller's ServiceAccount, such as its cloud identity."}
  - {key: livenessProbe, default: {}, about: "Timings for all its pods, such as timeoutSeconds."}
  - {key: readinessProbe, default: {periodSeconds: 2}, about: Timings for all its pods.}
  - {key: extraVolumes, default: [], about: More volumes for all its pods.}
  - {key: extraVolumeMounts, default: [], about: Their mounts.}
  - {key: rootCertificateAuthorities.secretName, default: "", about: A Secret with authorities that registries may use.}
  - {key: rootCertificateAuthorities.keys, default: [ca.crt], about: Its keys that hold PEM files.}
  - {key: networkPolicy, default: true, about: Whether ingress is limited to the ports that are served.}
  - {key: disruptionBudget, default: true, about: Whether a drain takes one replica at a time.}

kuik:
  - {key: monitoring.enabled, default: false, about: Whether a PodMonitor and the alerts are installed for Prometheus Operator.}
  - {key: monitoring.namespace, default: monitoring, about: Their namespace.}
  - {key: monitoring.labels, default: {}, about: The labels by which your Prometheus selects them.}

image-cache:
  - key: mode
    default: OnFailure
    allowed: [OnFailure, Always, Never, Mirror]
    about: When a pod's images are rewritten. Mirror is Never with the mirror on.
  - {key: mirror, default: false, about: Whether containerd asks the proxy first. It lets each proxy write containerd's certs.d.}
  - {key: serveRefusedLogins, default: false, about: Whether a login that its registry begins to refuse goes on getting the digests that it had.}
  - {key: backgroundBandwidth, default: "", about: "The most bytes a second for images that no node waits for, such as 20Mi. By default no limit."}
  - {key: holdMovedTags.repositories, default: [], about: Regular expressions for the repositories whose tags are held when they move.}
  - {key: holdMovedTags.minimumAge, default: "", about: "How long such a tag must stand for new content before pods get it, such as 72h."}
  - {key: holdMovedTags.publicKeys, default: [], about: "Keys as in cosign.pub, whose signature releases that content at once."}
  - {key: namespaceLimit, default: "", about: "The most that one namespace's images may take, such as 20Gi. By default nine tenths of what the others leave."}
  - {key: peers, default: false, about: Whether nodes serve each other. It gives each proxy containerd's socket.}
  - {key: autoPullAhead, default: false, about: "Whether a workload's new images are pulled onto its nodes while it rolls. It needs peers."}
  - {key: store.size, default: 50Gi, pattern: "^[1-9][0-9]{0,5}(Gi|Ti)$", about: "The size of the volume, in Gi or Ti."}
  - {key: store.limit, default: "", about: "The most that images may take. By default nine tenths of store.size, and on S3 no limit."}
  - {key: store.storageClass, default: "", about: By default that of the cluster.}
  - {key: store.existingClaim, default: "", about: A claim to use in place of a new one. Set store.size to its size.}
  - {key: store.s3.enabled, default: false, about: Whether the store is a bucket.}
  - {key: store.s3.secretName, default: kuik-image-cache-s3, about: The Secret with KUIK_STORE and the AWS variables.}
  - {key: replicas, default: 3, about: Those of a store on S3. A volume has one.}
  - key: resources
    default: {requests: {cpu: 50m, memory: 64Mi}, limits: {memory: 512Mi}}
    about: Those of the controller.
  - {key: expiryDelay, default: "", about: "How long an unused image is kept, such as 48h. By default 30 days."}
  - {key: architectures, default: [], about: The platforms to cache. By default those of the nodes.}
  - {key: ignoreNamespaces, default: [], about: Namespaces that are left alone.}
  - {key: ignoreImages, default: [], about: Regular expressions for images that are left alone.}
  - {key: acceptImages, default: [], about: "If there are any, only images that match one are cached."}
  - {key: ignorePullPolicyAlways, default: false, about: Whether containers with that pull policy are left alone.}
  - {key: protectKubeSystem, default: false, about: "Whether the images of kube-system are cached, and its pods rescued."}
  - &custom-resources
    key: customResources
    default: false
    about: Whether it may read the operators' kinds that the shipped rules name.
  - {key: credentialProviders.enabled, default: false, about: Whether the node's credential provider plugins run in the cache's pod.}
  - {key: credentialProviders.config, default: /etc/eks/image-credential-provider/config.json, about: Their configuration on the node.}
  - {key: credentialProviders.binDir, default: /etc/eks/image-credential-provider, about: Their directory on the node.}
  - {key: webhook.certManager, default: false, about: Whether cert-manager issues the certificate in place of the controller.}
  - {key: webhook.timeoutSeconds, default: 3, about: After this long a pod is admitted unchanged.}
  - {key: webhook.matchExpressions, default: [], about: More requirements for the labels of the pods that are rewritten.}
  - {key: routers.replicas, default: 2, about: They admit and repair pods while the store's pod is away.}
  - key: routers.resources
    default: {requests: {cpu: 10m, memory: 32Mi}, limits: {memory: 256Mi}}
    about: Those of each router.
  - {key: proxy.port, default: 7439, about: The port on each node's loopback. Rewritten pods have it in their images.}
  - {key: proxy.extraArgs, default: [], about: More flags for each proxy.}
  - key: proxy.resources
    default: {requests: {cpu: 10m, memory: 24Mi}, limits: {memory: 128Mi}}
    about: Those of each proxy.
  - {key: proxy.nodeSelector, default: {kubernetes.io/os: linux}, about: Pods on other nodes are not protected.}
  - {key: proxy.tolerations, default: [{operator: Exists}], about: Those of each proxy.}
  - {key: proxy.affinity, default: {}, about: That of each proxy.}
  - {key: restoreOnUninstall, default: needed, allowed: [needed, all], about: Which containers get their own image names back.}

tag-policy:
  - {key: workloadIdentity, default: false, about: Whether it may log in to a cloud as the ServiceAccount that a resource names.}

image-failover:
  - *custom-resources

node-eraser:
  - *custom-resources
  - {key: config, default: {}, about: "The manager and components of Eraser's configuration. Without any, the schedule is a dry run."}

remote-sync:
  - key: resources
    default: {requests: {cpu: 10m, memory: 32Mi}, limits: {memory: 512Mi}}
    about: Those of the controller.
