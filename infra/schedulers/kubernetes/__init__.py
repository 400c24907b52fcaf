"""KubeRay manifests, and the client that submits them."""
