FROM 127.0.0.1:5000/task-base
RUN mkdir /srv/site && echo hello >/srv/site/index.html
