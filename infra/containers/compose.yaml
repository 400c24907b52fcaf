# Shared Prefect and MLflow servers on PostgreSQL. Nothing starts until each password is set: see docs/clusters.md.
name: pawl

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: pawl
      POSTGRES_DB: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set it to letters and digits, such as the output of openssl rand -hex 24}
    configs:
      - {source: databases, target: /docker-entrypoint-initdb.d/databases.sql}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=pawl, --dbname=prefect]
      interval: 5s
      retries: 30

  prefect:
    image: prefecthq/prefect:3.9.8-python3.12
    restart: unless-stopped
    command: [prefect, server, start, --host, 0.0.0.0]
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://pawl:${POSTGRES_PASSWORD:?}@postgres/prefect
      PREFECT_SERVER_API_AUTH_STRING: pawl:${PREFECT_PASSWORD:?Set it to a long random text}
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_ANALYTICS_ENABLED: "false"
      DO_NOT_TRACK: "1"
    ports: ["${LISTEN_ADDRESS:-127.0.0.1}:4200:4200"]
    depends_on: {postgres: {condition: service_healthy}}

  mlflow:
    build:
      dockerfile_inline: |
        FROM python:3.12-slim
        RUN pip install --no-cache-dir "mlflow[auth]==3.18.2" psycopg2-binary
    restart: unless-stopped
    # MLflow's table of users is a file in the working folder.
    working_dir: /data
    command: [mlflow, server, --app-name, basic-auth, --host, 0.0.0.0, --artifacts-destination, /data/artifacts]
    environment:
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://pawl:${POSTGRES_PASSWORD:?}@postgres/mlflow
      MLFLOW_AUTH_ADMIN_USERNAME: admin
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_PASSWORD:?Set it to a long random text}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SECRET_KEY:?Set it to a long random text}
      MLFLOW_SERVER_ALLOWED_HOSTS: ${MLFLOW_HOSTS:-localhost:*,127.0.0.1:*}
      MLFLOW_DISABLE_TELEMETRY: "true"
      DO_NOT_TRACK: "1"
    volumes: [mlflow:/data]
    ports: ["${LISTEN_ADDRESS:-127.0.0.1}:5000:5000"]
    depends_on: {postgres: {condition: service_healthy}}

configs:
  databases:
    content: CREATE DATABASE mlflow;

volumes:
  postgres:
  mlflow:
