apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: cgroupfs
clusterDNS: [192.168.77.1]
clusterDomain: cluster.local
# Only the API server can reach a guest, and it has no client certificate.
authentication:
  anonymous: {enabled: true}
  webhook: {enabled: false}
authorization: {mode: AlwaysAllow}
# Measuring each container's disk is slow under emulation, and no scenario needs it.
localStorageCapacityIsolation: false
# On a slow host, a pod can take more than the usual 2 minutes to start. Giving up would only repeat the work.
runtimeRequestTimeout: 15m
featureGates: {ImageVolume: true}
