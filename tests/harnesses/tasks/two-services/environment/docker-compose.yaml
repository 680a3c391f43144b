services:
  main:
    depends_on: {store: {condition: service_healthy}}
  store:
    image: 127.0.0.1:5000/task-base
    init: true
    working_dir: /srv
    command: [sh, -c, "echo 4711 >code && exec python3 -m http.server"]
    healthcheck: {test: "curl -f 127.0.0.1:8000/code", interval: 200ms, retries: 100}
