# `prefect deploy --all` puts this deployment on the work pool below, whose workers need Pawl and this folder.
deployments:
  - name: pipeline
    entrypoint: pawl.pipelines.deployments.pipeline
    parameters: {file: pipeline.yaml}
    schedules:
      - {cron: "0 2 * * *", active: false}
    work_pool:
      name: pawl
