FROM 127.0.0.1:5000/task-base
RUN printf '#!/bin/sh\necho 42\n' >/answer && chmod +x /answer

FROM 127.0.0.1:5000/task-base
COPY --from=0 /answer /usr/local/bin/
RUN useradd agent && install -d -o agent /app
WORKDIR /app
