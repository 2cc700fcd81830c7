apiVersion: v2
name: moeray
description: Serves a mixture-of-experts model as a KubeRay RayService
version: 0.1.0
appVersion: 0.1.0
