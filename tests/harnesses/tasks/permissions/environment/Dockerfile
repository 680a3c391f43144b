FROM 127.0.0.1:5000/task-base
RUN groupadd team && useradd -G team ann && useradd bob && mkdir /srv/shared
