# One daemon with its state on a volume. It needs the secret pgserver-tokens: see docs/operations.md.
apiVersion: v1
kind: Service
metadata:
  name: pgserver
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: pgserver
  ports:
    - name: pgcomm
      port: 29600
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: pgserver
spec:
  serviceName: pgserver
  replicas: 1  # two would be two separate daemons behind one name
  selector:
    matchLabels:
      app.kubernetes.io/name: pgserver
  template:
    metadata:
      labels:
        app.kubernetes.io/name: pgserver
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # or a service named pgserver could add PGSERVER_* variables
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: pgserver
          image: pgcomm
          command: [pgserver]
          env:
            - name: PGSERVER_LISTEN
              value: 0.0.0.0:29600
            - name: PGSERVER_STATE
              value: /var/lib/pgserver/state.db
            - name: PGSERVER_TOKEN_FILE
              value: /etc/pgserver/tokens
            - name: PGSERVER_LOG_FORMAT
              value: json
          ports:
            - name: pgcomm
              containerPort: 29600
          startupProbe:  # a large state file takes a while to load
            httpGet: {path: /healthz, port: pgcomm}
            periodSeconds: 1
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: pgcomm}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: state, mountPath: /var/lib/pgserver}
            - {name: tokens, mountPath: /etc/pgserver, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tokens
          secret: {secretName: pgserver-tokens, defaultMode: 0440}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
