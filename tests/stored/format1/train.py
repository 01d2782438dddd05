import torch


def train(run, lr, layers, epochs):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.5)
    for epoch in run.epochs(epochs, model=model, optimizer=optimizer):
        print(f"trial {run.trial.number} trains epoch {epoch}")
        if lr > 0.9:
            raise ValueError("too fast")
        loss = model.weight.square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.batch("train", 1, loss=loss)
        run.log("val", loss=loss + len(layers) * 10 - 10)
