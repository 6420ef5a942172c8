apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - pgserver.yaml
images:
  - name: pgcomm
    newName: registry.example.com/pgcomm  # where you pushed the image
    newTag: latest
