# `tokenmill deploy RECIPE` registers these, with a copy of each scheduled one for that recipe.
# As they stand they serve the Compose stack's demo:
#   prefect deploy --all --prefect-file deployments/prefect.yaml
name: tokenmill
pull: []  # workers have tokenmill installed, so there is no code to fetch

deployments:
  - name: adhoc
    description: Builds any recipe, given by its URL or typed into the form.
    entrypoint: tokenmill.flows.build.build_dataset
    work_pool: {name: tokenmill}
    enforce_parameter_schema: false  # the flow checks a recipe, and says more clearly what is wrong
    parameters: {recipe: ""}  # so that the flow starts, and can say what is missing

  - name: nightly
    description: Builds one recipe every night. With no new data it publishes nothing.
    entrypoint: tokenmill.flows.build.build_dataset
    work_pool: {name: tokenmill}
    enforce_parameter_schema: false
    parameters: {recipe: "s3://tokenmill/recipes/demo.yaml"}
    schedules: [{slug: nightly, cron: "0 2 * * *", timezone: UTC}]
    concurrency_limit: {limit: 1, collision_strategy: ENQUEUE}

  - name: adhoc
    description: Trains a recipe's tokenizer and saves it, without building the dataset.
    entrypoint: tokenmill.flows.build.train_tokenizer
    work_pool: {name: tokenmill}
    enforce_parameter_schema: false
    parameters: {recipe: "", output: ""}

  - name: adhoc
    description: Rolls a dataset back, holds or releases it, or pins a version.
    entrypoint: tokenmill.flows.upkeep.manage_dataset
    work_pool: {name: tokenmill}
    parameters: {dataset: "", action: hold}

  - name: weekly
    description: Reads and checks all of a dataset's current version every Sunday.
    entrypoint: tokenmill.flows.upkeep.verify_dataset
    work_pool: {name: tokenmill}
    parameters: {dataset: "s3://tokenmill/store/datasets/demo"}
    schedules: [{slug: weekly, cron: "0 5 * * 0", timezone: UTC}]
    concurrency_limit: {limit: 1, collision_strategy: ENQUEUE}

  - name: weekly
    description: Removes what no kept version needs. It is paused until you resume it.
    entrypoint: tokenmill.flows.upkeep.collect_garbage
    work_pool: {name: tokenmill}
    parameters: {where: "s3://tokenmill/store/datasets/demo", delete: true}
    schedules: [{slug: weekly, cron: "0 12 * * 0", timezone: UTC, active: false}]
    paused: true
    concurrency_limit: {limit: 1, collision_strategy: ENQUEUE}
