FROM 127.0.0.1:5000/task-base
RUN useradd -m dev && echo note >/srv/notes
USER dev
WORKDIR /home/dev
