# Builders without privilege. The secret "builders" has ca.crt, tls.crt and tls.key.
apiVersion: apps/v1
kind: Deployment
metadata: {name: builders}
spec:
  replicas: 3
  selector: {matchLabels: {app: builders}}
  template:
    metadata: {labels: {app: builders}}
    spec:
      containers:
        - name: buildkitd
          image: ghcr.io/lazylayer/lazylayer:v1-rootless
          args:
            - --addr=unix:///run/user/1000/buildkit/buildkitd.sock
            - --addr=tcp://:1234
            - --tlscacert=/tls/ca.crt
            - --tlscert=/tls/tls.crt
            - --tlskey=/tls/tls.key
            - --oci-worker-no-process-sandbox
          env: [{name: LAZYLAYER_UPGRADE_ZSTD_CACHE, value: "on"}]
          resources: {limits: {squat.ai/fuse: 1}}
          securityContext:
            seccompProfile: {type: Unconfined}
            appArmorProfile: {type: Unconfined}
          readinessProbe: {exec: {command: [lazylayerd, status]}}
          volumeMounts:
            - {name: tls, mountPath: /tls}
            - {name: state, mountPath: /home/user/.local/share/buildkit}
      volumes:
        - {name: tls, secret: {secretName: builders}}
        - {name: state, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: builders}
spec:
  selector: {app: builders}
  ports: [{port: 1234}]
---
# Offers each node's /dev/fuse as squat.ai/fuse. Only this pod is privileged.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: fuse-device, namespace: kube-system}
spec:
  selector: {matchLabels: {app: fuse-device}}
  template:
    metadata: {labels: {app: fuse-device}}
    spec:
      containers:
        - name: plugin
          image: squat/generic-device-plugin
          args:
            - --domain=squat.ai
            - '--device={"name": "fuse", "groups": [{"count": 100, "paths": [{"path": "/dev/fuse"}]}]}'
          securityContext: {privileged: true}
          volumeMounts:
            - {name: plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: dev, mountPath: /dev}
      volumes:
        - {name: plugins, hostPath: {path: /var/lib/kubelet/device-plugins}}
        - {name: dev, hostPath: {path: /dev}}
