# A consumer needs the node's run directory, and no capability, network or shared /dev/shm.
apiVersion: v1
kind: Pod
metadata:
  name: quotes
  namespace: tiled
spec:
  nodeSelector: {tiled: "true"}
  automountServiceAccountToken: false
  containers:
    - name: quotes
      image: localhost/tiled:0.2.0
      # The name keeps its place through a restart, and it outwaits any update of the daemon.
      args: [recv, quotes, --format, lines, --name, pod, --reconnect, inf]
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        seccompProfile: {type: RuntimeDefault}
        capabilities:
          drop: [ALL]
      resources:
        requests: {cpu: 100m, memory: 256Mi}
        limits: {memory: 256Mi}
      volumeMounts:
        - {name: run, mountPath: /run/tiled, readOnly: true}
  volumes:
    - name: run  # the folder, not the socket in it, which a restart replaces
      hostPath: {path: /run/tiled, type: DirectoryOrCreate}
