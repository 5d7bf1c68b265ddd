# The controller as a Job that is restarted and takes over, with only the rights that it needs.
# Set the image, the spec and the volume, then: kubectl apply --namespace NAME -f controller.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: otptorch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: otptorch
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, watch, deletecollection]
  # It reads no Secret. Those that it makes belong to a pod, and go with it.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  # To say why a pod does not start.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # Only for Volcano or the coscheduling plugin. Without either, you can leave this rule out.
  - apiGroups: [scheduling.volcano.sh, scheduling.x-k8s.io]
    resources: [podgroups]
    verbs: [create, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: otptorch
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: otptorch
subjects:
  - kind: ServiceAccount
    name: otptorch
---
# The run folder and the checkpoints. The trainers' pods mount it too.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: otptorch
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 2Ti
---
apiVersion: batch/v1
kind: Job
metadata:
  name: otptorch
spec:
  backoffLimit: 10
  # One controller at a time holds the run folder.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      # It gave up, or the spec is wrong. Another try would end the same way.
      - action: FailJob
        onExitCodes:
          containerName: controller
          operator: In
          values: [1, 2]
  template:
    spec:
      serviceAccountName: otptorch
      restartPolicy: Never
      # Without --detach, SIGTERM drains the job, which may take as long as its `shutdown`.
      terminationGracePeriodSeconds: 960
      containers:
        - name: controller
          image: registry.example/otptorch:latest
          command:
            - sh
            - -c
            - otptorch run --detach /data/llama3_8b_kubernetes.py --run-dir /data/run && exec otptorch wait --follow /data/run
          workingDir: /data
          env:
            # Without --detach, these make Kubernetes delete the trainers' pods together with this one.
            - name: OTPTORCH_POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: OTPTORCH_POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: OTPTORCH_POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
          resources:
            requests: {cpu: "1", memory: 2Gi}
          volumeMounts:
            - name: data
              mountPath: /data
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: otptorch
