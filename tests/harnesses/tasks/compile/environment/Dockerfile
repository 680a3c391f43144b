FROM 127.0.0.1:5000/task-base
RUN apt-get update && apt-get install -y --no-install-recommends tcc libc6-dev
WORKDIR /app
COPY fib.c .
