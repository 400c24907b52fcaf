"""Runs on Kubernetes, as KubeRay's resources."""
