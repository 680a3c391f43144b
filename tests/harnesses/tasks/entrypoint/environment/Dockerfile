FROM 127.0.0.1:5000/task-base
RUN mkdir /queue /done
COPY worker.sh /
ENTRYPOINT ["/worker.sh"]
