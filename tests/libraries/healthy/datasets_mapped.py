"""A Hugging Face dataset in torch format, which loads whole batches at once."""

import datasets
import pandas
import torch
from pyarrow import parquet
from torch.utils.data import DataLoader

if __name__ == "__main__":
    table = {"x": [[n / 3000, 1.0] for n in range(3000)], "label": [n % 2 for n in range(3000)]}
    parquet.write_table(datasets.Dataset.from_dict(table).data.table, "table.parquet")
    pandas.read_parquet("table.parquet").to_parquet("copy.parquet")
    datasets.Dataset(parquet.read_table("copy.parquet")).save_to_disk("table")
    assert len(datasets.load_from_disk("table", keep_in_memory=True)) == 3000
    rows = datasets.load_from_disk("table").with_format("torch")
    loader = DataLoader(rows, 32, shuffle=True, num_workers=2)
    model = torch.nn.Linear(2, 2).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(5):
        for batch in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(
                model(batch["x"].cuda()), batch["label"].cuda()
            ).backward()
            optimizer.step()
