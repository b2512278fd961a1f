# The coordinator, with its volume and its RBAC permissions. Set `image` to your registry path, and apply
# this file in a dedicated namespace. See docs/kubernetes.md.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: mcctl
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: mcctl
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, list, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [mcctl-ticket]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: mcctl
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: mcctl }
subjects:
  - { kind: ServiceAccount, name: mcctl }
---
# The coordinator writes its ticket (address, certificate and shared secret) to this Secret.
apiVersion: v1
kind: Secret
metadata:
  name: mcctl-ticket
---
apiVersion: v1
kind: Service
metadata:
  name: mcctl
spec:
  selector: { app.kubernetes.io/name: mcctl }
  ports:
    - { name: grpc, port: 7878 }
    - { name: nats, port: 7879 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: mcctl
spec:
  serviceName: mcctl
  replicas: 1
  selector:
    matchLabels: { app.kubernetes.io/name: mcctl }
  template:
    metadata:
      labels: { app.kubernetes.io/name: mcctl }
    spec:
      serviceAccountName: mcctl
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        fsGroup: 65534
        # With the default policy, every restart would make the credentials file group-readable.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: coordinator
          image: mcctl-coordinator:0.2.0
          command: [mcctl, coordinator, --resident]
          env:
            - name: POD_IP
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
            - { name: MCCTL_ADVERTISE, value: "mcctl,$(POD_IP)" }
            - { name: MCCTL_GRPC_PORT, value: "7878" }
            - { name: MCCTL_NATS_LISTEN_PORT, value: "7879" }
            - { name: MCCTL_TICKET_SECRET, value: mcctl-ticket }
            - { name: MCCTL_HOME, value: /data/mcctl }
          ports:
            - { name: grpc, containerPort: 7878 }
            - { name: nats, containerPort: 7879 }
          readinessProbe:
            tcpSocket: { port: grpc }
            periodSeconds: 2
          resources:
            requests: { cpu: 100m, memory: 256Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: home, mountPath: /data }
  volumeClaimTemplates:
    - metadata:
        name: home
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
