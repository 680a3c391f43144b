FROM 127.0.0.1:5000/task-base
ENV FROM_IMAGE=yes
RUN mkdir /job
