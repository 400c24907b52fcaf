# `prefect deploy --all` puts these deployments on the work pool below, whose workers need Pawl and this folder.
definitions:
  work_pool: &work_pool
    name: pawl

deployments:
  - name: recipe
    entrypoint: pawl.pipelines.deployments.train
    parameters: {recipe: recipe.yaml}
    work_pool: *work_pool
  - name: recipe
    entrypoint: pawl.pipelines.deployments.retrain
    parameters: {recipe: recipe.yaml}
    schedules:
      - {cron: "0 2 * * *", active: false}
    work_pool: *work_pool
  - name: step
    entrypoint: pawl.pipelines.deployments.rerun
    work_pool: *work_pool
