FROM 127.0.0.1:5000/task-base
WORKDIR /app
RUN echo 'print(sum([len(it) for it in [b"x" * (n << 20) for n in range(50)]]))' >total.py
