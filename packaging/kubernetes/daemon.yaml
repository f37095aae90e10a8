# One daemon on each node that has the label tiled=true. docs/install.md explains the choices.
apiVersion: v1
kind: Namespace
metadata:
  name: tiled
  labels:
    pod-security.kubernetes.io/enforce: privileged  # for hostNetwork, hostPath and the capabilities
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: tiled
  namespace: tiled
data:
  tiled.toml: |
    [daemon]
    user = "tiled"

    [metrics]
    # The pod has the node's network, and metrics have no authentication. To let a Prometheus
    # on another host scrape them, write ":9750" here and add the annotations below.
    listen = "127.0.0.1:9750"

    [[interface]]
    name = "eth0"

    [[channel]]
    name = "quotes"
    ports = [9000]
    depth = 4096
    allow = ["10001"]  # the consumer's runAsUser
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tiled
  namespace: tiled
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tiled}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}  # two daemons cannot share a node's ports
  template:
    metadata:
      labels: {app.kubernetes.io/name: tiled}
      # annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9750"}
    spec:
      nodeSelector: {tiled: "true"}
      hostNetwork: true
      automountServiceAccountToken: false
      containers:
        - name: tiled
          image: localhost/tiled:0.2.0
          env:
            - {name: TILED_INSTALLED_ONLY, value: "1"}
          securityContext:
            # Kubernetes gives capabilities only to root. tiled becomes `user` before it opens a port.
            runAsUser: 0
            runAsGroup: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities:
              drop: [ALL]
              add:
                - CHOWN  # the run directory; given up at the start
                - SETUID  # given up at the start
                - SETGID  # given up at the start
                - NET_RAW
                - NET_ADMIN
                - BPF
                - PERFMON  # given up at the start, unless the kernel's BPF verifier needs it
                - IPC_LOCK  # a pod cannot raise its limit on locked memory
                - SYS_NICE  # given up at the start. Without it the runtime's profile forbids mbind
          resources:  # equal and whole, so that the static CPU manager gives it cores of its own
            requests: {cpu: "2", memory: 1Gi}
            limits: {cpu: "2", memory: 1Gi}
          startupProbe:
            httpGet: {path: /readyz, host: 127.0.0.1, port: 9750}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, host: 127.0.0.1, port: 9750}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, host: 127.0.0.1, port: 9750}
            periodSeconds: 10
            timeoutSeconds: 5
          volumeMounts:
            - {name: config, mountPath: /etc/tiled, readOnly: true}
            - {name: run, mountPath: /run/tiled}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: config
          configMap: {name: tiled}
        - name: run
          hostPath: {path: /run/tiled, type: DirectoryOrCreate}
        - name: shm  # the node's, where the next pod finds the rings. It counts as the pod's memory
          hostPath: {path: /dev/shm, type: Directory}
