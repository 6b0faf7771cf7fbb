"""An epoch of torchvision's augmentation, with no workers."""

import torch

from benchmarks.pipelines import PIPELINES, np, photo


class Photos(torch.utils.data.Dataset):
    def __init__(self):
        random = np.random.default_rng(0)
        self.photos, self.transform = [photo(random)[0] for _ in range(16)], PIPELINES["colour"][0]()

    def __len__(self):
        return 1500

    def __getitem__(self, index):
        return self.transform(self.photos[index % 16])


torch.set_num_threads(1)
torch.manual_seed(0)
for batch in torch.utils.data.DataLoader(Photos(), 32):
    batch.sum()
