FROM 127.0.0.1:5000/task-base
WORKDIR /app
COPY settings .env
RUN git init -q && git config user.name dev && git config user.email dev@localhost \
 && git add . && git commit -qm first && git rm -q .env && git commit -qm second
